"""Where torch hands the job's thread to the agent: around optimizer steps, and before forward passes."""

from __future__ import annotations

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

_CALL_ATTRIBUTE = "_compiled_call_impl"


def hook_optimizers(before: Callable[..., None], after: Callable[..., None]) -> None:
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(_unseen_by_compiler(before))
    optimizers.register_optimizer_step_post_hook(_unseen_by_compiler(after))
    _keep_step_hooks_out_of_graphs(optimizers.Optimizer)


def hook_spawned_ranks(on_error: Callable[[BaseException], None]) -> None:
    """torch.multiprocessing.spawn catches its ranks' errors, so `sys.excepthook` never sees them."""
    spawn: Any = sys.modules["torch.multiprocessing.spawn"]
    run_rank = spawn._wrap

    @functools.wraps(run_rank)  # it is pickled by name
    def run_watched_rank(main: Callable[..., object], *rest: Any) -> None:
        def watched_main(*arguments: Any) -> None:
            try:
                main(*arguments)
            except Exception as error:
                on_error(error)
                raise

        run_rank(watched_main, *rest)

    spawn._wrap = run_watched_rank


def call_after(owner: type, method: str, callback: Callable[[Any], None]) -> None:
    """Has `callback(self)` follow each call of the method."""
    original, hook = getattr(owner, method), _unseen_by_compiler(callback)

    @functools.wraps(original)
    def wrapper(self: Any, /, *arguments: Any, **options: Any) -> Any:
        result = original(self, *arguments, **options)
        hook(self)
        return result

    _leave_uncompiled(wrapper, callees_too=False)
    setattr(owner, method, wrapper)


def wrap(owner: type, method: str, around: Callable[..., Any]) -> None:
    """Has `around(original, self, ...)` called in place of the method."""
    original = getattr(owner, method)

    @functools.wraps(original)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        return around(original, *arguments, **options)

    _leave_uncompiled(wrapper, callees_too=False)
    _leave_uncompiled(around, callees_too=False)
    setattr(owner, method, wrapper)


def followed_by(function: Callable[..., Any], callback: Callable[[], None]) -> Callable[..., Any]:
    hook = _unseen_by_compiler(callback)

    def wrapper(*arguments: Any, **options: Any) -> Any:
        result = function(*arguments, **options)
        hook()
        return result

    return wrapper


def called_within(context: Callable[[], Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, run inside `with context()`."""

    @functools.wraps(function)
    def wrapper(*arguments: Any, **options: Any) -> Any:
        with context():
            return function(*arguments, **options)

    return wrapper


class CallWatch:
    """Calls back before each of this thread's next `count` calls of C functions, unless it is being profiled."""

    def __init__(self, callback: Callable[[], None], count: int) -> None:
        self._callback, self._left = callback, count
        _leave_uncompiled(CallWatch._on_event, callees_too=True)
        if sys.getprofile() is None:
            sys.setprofile(self._on_event)

    def close(self) -> None:
        self._left = 0

    def _on_event(self, _frame: object, event: str, _argument: object) -> None:
        if event == "c_call" and self._left:
            self._left -= 1
            self._callback()
        if not self._left:
            sys.setprofile(None)


class ForwardWatch:
    """Calls back with each module that is called, and its inputs. That is slow, so it is on only while needed.

    torch.compile would notice a forward hook, and compile again. This uses an attribute that torch reads
    before each call instead, outside anything that is compiled.
    """

    _active: ClassVar[dict[ForwardWatch, None]] = {}
    _switching = threading.RLock()

    def __init__(self, callback: Callable[[Any, Any], None]) -> None:
        self._callback = callback

    def switch(self, *, on: bool) -> None:
        with self._switching:
            if on == (self in self._active) or not can_watch_forward():
                return
            if on:
                self._active[self] = None
            else:
                del self._active[self]
            attribute = _call_attribute() if self._active else None
            setattr(sys.modules["torch.nn"].Module, _CALL_ATTRIBUTE, attribute)

    @classmethod
    def reset_after_fork(cls) -> None:
        cls._switching = threading.RLock()  # the thread that may hold it is not in the child
        for watch in list(cls._active):
            watch.switch(on=False)


def can_watch_forward() -> bool:
    return hasattr(getattr(sys.modules.get("torch.nn"), "Module", None), _CALL_ATTRIBUTE)


@functools.cache
def _call_attribute() -> object:
    is_compiling = sys.modules["torch"].compiler.is_compiling

    class Attribute:  # not a property, which TorchScript would try to compile
        def __get__(self, module: Any, _owner: type | None = None) -> Any:
            if module is None:
                return None
            if not is_compiling() and (caller := sys._getframe(1)).f_code.co_name == "_wrapped_call_impl":
                inputs = caller.f_locals.get("args"), caller.f_locals.get("kwargs")
                for watch in list(ForwardWatch._active):
                    watch._callback(module, inputs)
            return module.__dict__.get(_CALL_ATTRIBUTE)

        def __set__(self, module: Any, value: Any) -> None:
            module.__dict__[_CALL_ATTRIBUTE] = value

    _leave_uncompiled(Attribute.__get__, callees_too=True)
    return Attribute()


class ReceiveWatch:
    """Calls back before this rank waits for another's tensors, as a pipeline's later stage does."""

    def __init__(self, callback: Callable[[], None]) -> None:
        self._group = sys.modules["torch.distributed"].ProcessGroup
        names = {"recv", "recv_anysource", "broadcast", "scatter"} & vars(self._group).keys()
        self._originals = {name: vars(self._group)[name] for name in names}
        for name in names:
            setattr(self._group, name, _preceded(getattr(self._group, name), lambda *_: callback()))

    def close(self) -> None:
        for name, original in self._originals.items():
            setattr(self._group, name, original)
        self._originals = {}


class Interrupt:
    """Runs a callback on the main thread, between two bytecodes.

    The pending call is `bool(self._call)`. A ctypes callback would swallow a KeyboardInterrupt or a SystemExit.
    """

    def __init__(self, callback: Callable[[], None]) -> None:
        self._callback = callback
        self._call: _PendingCall | None = None

    def request(self) -> None:
        api = ctypes.pythonapi
        if self._call is None:
            self._call = _PendingCall(_unseen_by_compiler(self._callback))
            _leave_uncompiled(_PendingCall.__bool__, callees_too=True)
            # Never freed, since the interpreter's queue holds no reference.
            api.Py_IncRef(ctypes.py_object(self._call))
        if not self._call.is_queued:
            self._call.is_queued = True
            if api.Py_AddPendingCall(api.PyObject_IsTrue, ctypes.py_object(self._call)):
                self._call.is_queued = False


class _PendingCall:
    def __init__(self, callback: Callable[[], None]) -> None:
        self.is_queued = False
        self._callback = callback

    def __bool__(self) -> bool:
        try:
            self._callback()
        finally:
            self.is_queued = False
        return False


class GraphSteps:
    """A replayed CUDA graph runs no hook, so its replay stands for the optimizer calls that it captured."""

    def __init__(self, graph: Any, before: Callable[..., None], after: Callable[..., None]) -> None:
        self.captured: list[Any] | None = None  # a list while a capture is under way
        optimizers: WeakKeyDictionary[Any, list[Any]] = WeakKeyDictionary()

        def end(instance: Any) -> None:
            optimizers[instance], self.captured = self.captured or [], None

        def before_replay(instance: Any) -> None:
            for optimizer in optimizers.get(instance, ())[:1]:
                before(optimizer)

        def after_replay(instance: Any) -> None:
            for optimizer in optimizers.get(instance, ()):
                after(optimizer)

        call_after(graph, "capture_begin", lambda _: setattr(self, "captured", []))
        call_after(graph, "capture_end", end)
        call_after(graph, "replay", after_replay)
        graph.replay = _preceded(graph.replay, before_replay)


def _preceded(method: Callable[..., Any], callback: Callable[[Any], None]) -> Callable[..., Any]:
    hook = _unseen_by_compiler(callback)

    @functools.wraps(method)
    def wrapper(self: Any, /, *arguments: Any, **options: Any) -> Any:
        hook(self)
        return method(self, *arguments, **options)

    return wrapper


def starts_training_pass(module: Any) -> bool:
    """Tells a model in training from an evaluation, a metric or an image transform."""
    return sys.modules["torch"].is_grad_enabled() and any(p.requires_grad for p in module.parameters())


def _keep_step_hooks_out_of_graphs(base: Any) -> None:
    """Lets the hooks run under torch.compile(optimizer.step), by leaving torch's wrapper of it uncompiled.

    Only for torch's own optimizers, which break the graph there anyway. Others may be compiled whole.
    """
    wrap = base.profile_hook_step

    def spare(wrapper: Any) -> Any:
        if getattr(wrapper.__wrapped__, "__code__", wrap.__code__).co_name == "_use_grad":
            wrapper.__code__ = wrapper.__code__.replace()  # all wrappers share the original
            _leave_uncompiled(wrapper, callees_too=False)
        return wrapper

    base.profile_hook_step = staticmethod(lambda step: spare(wrap(step)))
    for kind in base.__subclasses__():
        if hasattr(kind.step, "hooked"):  # the script made one before it attached
            spare(kind.step)


def _unseen_by_compiler(callback: Callable[..., None]) -> Callable[..., None]:
    """Traced into a graph, the hook is empty. Called between graphs, it runs as plain Python."""
    is_compiling = sys.modules["torch"].compiler.is_compiling

    def hook(*arguments: Any) -> None:
        if not is_compiling():
            callback(*arguments)

    _leave_uncompiled(hook, callees_too=True)
    return hook


def _leave_uncompiled(function: Callable[..., Any], *, callees_too: bool) -> None:
    """Unlike torch.compiler.disable, this neither breaks a graph nor imports the compiler."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip, default = frames._FrameAction.SKIP, frames._FrameAction.DEFAULT
        strategy = frames._FrameExecStrategy(skip, skip if callees_too else default)
        frames.set_code_exec_strategy(function.__code__, strategy)
