"""A lock for short bookkeeping, which the child of a fork never inherits held."""

import os
import threading

BOOKKEEPING = threading.RLock()
"""A fork waits for it, so its holder must wait for nothing."""

os.register_at_fork(
    before=BOOKKEEPING.acquire,
    after_in_parent=BOOKKEEPING.release,
    after_in_child=BOOKKEEPING.release,
)
