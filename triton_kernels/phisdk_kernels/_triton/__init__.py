"""The only package that touches Triton's private interfaces. Tested on 3.6 and the newest."""

import threading

# The interpreter patches triton.language in place, so nothing may compile or interpret beside it.
LOCK = threading.RLock()
