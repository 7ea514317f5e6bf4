"""Starts the agent in a job under `devwatch exec`, once the job imports torch, or when it runs short of memory.

Every Python that the job starts runs this file, whatever its version, so the syntax is Python 2's too.
"""

import os
import sys

_HERE = os.path.dirname(os.path.abspath(__file__))
_PACKAGE_PARENT = os.path.dirname(os.path.dirname(os.path.dirname(_HERE)))


class _DevwatchFinder:
    """Makes `import devwatch` work without exposing the packages that are installed beside it."""

    def find_spec(self, name, path=None, target=None):
        if name != "devwatch":
            return None
        from importlib.machinery import PathFinder

        return PathFinder.find_spec(name, [_PACKAGE_PARENT])


def _attach():
    import devwatch

    devwatch.attach()


def _attach_when_asked():
    """SIGURG does nothing by default, and hardly any program uses it. `signal` itself is slow to import."""
    import _signal
    import _thread

    def attach_once(number, _frame):
        _signal.signal(number, _signal.SIG_DFL)
        _thread.start_new_thread(_attach, ())  # this thread may be in the middle of an import

    if _signal.getsignal(_signal.SIGURG) == _signal.SIG_DFL:
        _signal.signal(_signal.SIGURG, attach_once)
        _signal.siginterrupt(_signal.SIGURG, False)


def _run_hidden_sitecustomize():
    """Debian, conda and tracing tools have one of their own, which this file shadows."""
    ours = sys.modules.pop("sitecustomize")
    try:
        import sitecustomize  # noqa: F401
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)


if __name__ == "sitecustomize":
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _HERE]
    if sys.version_info >= (3, 10):
        sys.meta_path.insert(0, _DevwatchFinder())
        from devwatch.agent.import_watch import when_imported

        when_imported("torch", _attach)
        _attach_when_asked()
    _run_hidden_sitecustomize()
