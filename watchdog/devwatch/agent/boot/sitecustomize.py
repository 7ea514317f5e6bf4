"""Starts the agent in a job under `devwatch exec`, once the job imports torch.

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
    _run_hidden_sitecustomize()
