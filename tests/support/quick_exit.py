"""A plugin for the pytests that tests start. It saves each about a fifth of its CPU time.

Python and pytest go through all objects several times as a process ends, though nearly all of them are
modules and classes. Frozen objects are left out of that.
"""

import atexit
import gc

gc.freeze()
atexit.register(gc.freeze)
