"""Loads `_swml_run`, and then the `sitecustomize` that this one hides.

`swml run` puts both files first on PYTHONPATH, where even Python 2 finds them.
"""

import os
import sys

if sys.version_info >= (3, 4):  # noqa: UP036
    import _swml_run  # noqa: F401

_directory = os.path.dirname(os.path.abspath(__file__))
sys.path[:] = [_entry for _entry in sys.path if os.path.abspath(_entry) != _directory]
_this = sys.modules.pop(__name__)
try:
    __import__(__name__)
except ImportError as error:
    if getattr(error, "name", __name__) != __name__:
        raise
finally:
    # The import that runs this file expects to find a module there.
    sys.modules.setdefault(__name__, _this)
