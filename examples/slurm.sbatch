#!/usr/bin/env bash
# ConvNeXt-B on 8 machines of 8 GPUs: sbatch examples/slurm.sbatch /path/to/imagenet
# A job that is requeued or restarted continues from its last saved state.
#SBATCH --nodes=8
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=96
#SBATCH --time=24:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

head=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)

# The run's folder must be on shared storage, or be a URL: another machine may be first next time.
srun torchrun --nnodes="$SLURM_NNODES" --nproc-per-node=8 --max-restarts=3 \
    --rdzv-backend=c10d --rdzv-endpoint="$head:29500" --rdzv-id="$SLURM_JOB_ID" \
    -m fnrobust.cli train imagenet-convnext-b-convstem --data "$1" --batch-size 5120 \
    --out "runs/convnext-b-$SLURM_JOB_ID" --resume-if-exists
