"""Running a model on several workers with TVM's Disco. See ``docs/distributed.md``."""

from .cache import ShardedCache
from .session import Session
from .sockets import join

__all__ = ["Session", "ShardedCache", "join"]
