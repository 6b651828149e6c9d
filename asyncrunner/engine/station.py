"""One backend and its workers. Stations share nothing but the board, so a dead one holds up no other."""

from collections.abc import Callable

from asyncrunner import backends
from asyncrunner.engine.adoption import Adopter
from asyncrunner.engine.live_jobs import Board
from asyncrunner.engine.stages.batch import Dispatcher
from asyncrunner.engine.stages.diagnose import Diagnoser
from asyncrunner.engine.stages.poll import Monitor
from asyncrunner.engine.stages.size import Learner
from asyncrunner.engine.worker import Health, Worker
from asyncrunner.model.clock import Clock
from asyncrunner.model.settings import BackendSettings
from asyncrunner.store.store import Store


class Station:
    def __init__(
        self,
        name: str,
        settings: BackendSettings,
        board: Board,
        store: Store,
        learner: Learner,
        health: Health,
        is_answering: Callable[[str], bool],
    ) -> None:
        store.save_backend(name, settings)
        self.health = health
        self.backend = backend = backends.create(settings, store.folder.path, Clock())
        self.monitor = Monitor(backend, board, store, health)
        self.dispatcher = Dispatcher(name, backend, board, store, self.monitor, learner, health, is_answering)
        self.diagnoser = Diagnoser(backend, board, health)
        self.adopter = Adopter(backend.foreign, lambda: backend.sampling_s, board, health) if backend.foreign else None

    @property
    def workers(self) -> dict[str, Worker]:
        """By the purpose of their calls to the scheduler."""
        workers = {"submit": self.dispatcher, "watch": self.monitor, "diagnose": self.diagnoser, "adopt": self.adopter}
        return {purpose: worker for purpose, worker in workers.items() if worker}
