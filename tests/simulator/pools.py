"""The graphs' pools of memory. A pool keeps the most that a capture needed, for each stream.

It lasts until its last graph has gone, and nothing outside a capture can use its memory.
"""

import itertools
from collections import Counter, defaultdict

from .memory import usage

_numbers = itertools.count(1)
_users = Counter()
_kept = defaultdict(Counter)
_recording = {}


def handle():
    return 0, next(_numbers)


def begin(pool, stream):
    if pool in _recording:
        raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
    _users[pool] += 1
    _recording[pool] = stream, usage.now
    usage.pooled -= _kept[pool][stream]  # The capture may use that again.
    usage.capture_peak = usage.now


def grow(pool):
    stream, before = _recording[pool]
    _kept[pool][stream] = max(_kept[pool][stream], usage.capture_peak - before)
    usage.pooled += _kept[pool][stream]


def end(device, pool):
    if _recording.pop(pool, None) is None:
        raise RuntimeError("endAllocatePool: not currently recording to mempool_id")


def release(device, pool):
    assert _users[pool] > 0, "A pool was released more often than it was taken."
    _users[pool] -= 1
    if not _users[pool]:
        usage.pooled -= _kept.pop(pool).total()


def snapshot():
    return [{"segment_pool_id": pool, "total_size": _kept[pool].total()} for pool in _kept]
