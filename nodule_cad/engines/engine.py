"""What nodule-cad's engines add to MONAI's own."""

from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine, Events
from monai.handlers import StatsHandler

from nodule_cad.devices import rank


def attach_handlers(engine: Engine, handlers: Iterable[Any]) -> None:
    """Errors reach the caller without being printed first, and only the first rank prints statistics."""
    engine.add_event_handler(Events.EXCEPTION_RAISED, _raise)
    engine.logger = engine.logger.getChild("quiet")
    engine.logger.setLevel("CRITICAL")
    for handler in handlers:
        if not (rank() and isinstance(handler, StatsHandler)):
            handler.attach(engine)


def _raise(_: Engine, error: BaseException) -> None:
    raise error
