"""The program that sends one notification. It reads its order on stdin, and prints why it failed, if it did."""

import json
import signal
import sys


def main() -> str | None:
    order = json.load(sys.stdin)
    # The deadline is our own, since devwatch may be gone by then.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
    signal.setitimer(signal.ITIMER_REAL, max(order["timeout"], 0.001))
    try:
        import apprise
    except ImportError:
        return "apprise is not installed; install devwatch with its `notify` extra"
    service = apprise.Apprise.instantiate(order["url"])
    if service is None:
        return "apprise does not accept the URL; try it with `apprise -vv -b test URL`"
    delivered = apprise.Apprise(service).notify(
        order["body"], order["title"], apprise.NotifyType.WARNING, body_format=apprise.NotifyFormat.TEXT
    )
    return None if delivered else "the endpoint could not be reached, or refused the message"


if __name__ == "__main__" and (failure := main()):
    print(failure)
    sys.exit(1)
