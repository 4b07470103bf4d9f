"""Running an `nn.Module` as a pure function of its weights.

`functional` is the entry. Each pass is a `torch.func.functional_call` (`_wrapper`). That alone does
not make a module pure, and the other files add what it lacks:

- `_copy_or_original`: a pass runs a copy of the module, which stays in one mode and so compiles.
- `copies`: copying a module with its hooks and closures.
- `_snapshot`: what a pass leaves in the module, such as a cache, is removed.
- `_layers`: dropout draws from a key, and linear layers and convolutions can be watched.
- `_backward`: activation checkpointing reads the weights again after `functional_call` has ended.
- `_blocks`: activation checkpointing for a model that has none.
- `sync_norm`: batch norm over several processes.

tests/oddities.py has a model that needs each.
"""
