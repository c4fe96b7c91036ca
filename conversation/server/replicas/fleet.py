"""What the front knows of its replicas: which are up, and how busy."""

import asyncio
import logging
from collections.abc import Iterator, Sequence

from prometheus_client import Metric
from prometheus_client.registry import Collector
from ray.serve.handle import DeploymentHandle

from conversation.errors import ModelError
from conversation.server.failures import RefusedError
from conversation.server.replicas.affinity import Affinity
from conversation.server.replicas.replica import Report
from conversation.server.service import Service

logger = logging.getLogger("conversation.server")

_POLL_SECONDS = 0.5
_SILENT_SECONDS = 5.0


class Member:
    def __init__(self, number: int, handle: DeploymentHandle) -> None:
        self.number, self.handle = number, handle
        self.running = 0
        self.metrics: list[Metric] = []
        self.down = asyncio.Event()
        self.down.set()

    @property
    def up(self) -> bool:
        return not self.down.is_set()

    def mark(self, up: bool) -> None:
        if up and not self.up:
            logger.info("Replica %d is up.", self.number)
            self.down.clear()
        elif self.up and not up:
            logger.warning("Replica %d is down.", self.number)
            self.down.set()

    async def ask(self) -> Report | None:
        response = self.handle.report.remote()
        try:
            return await asyncio.wait_for(response, _SILENT_SECONDS)
        except Exception:  # it is silent, or Ray says in one of many ways that it has died
            response.cancel()
            return None


class Fleet(Collector):
    def __init__(self, handles: Sequence[DeploymentHandle], service: Service) -> None:
        self.members = [Member(number, handle) for number, handle in enumerate(handles)]
        self._service = service
        self._affinity = Affinity()
        self._started = False  # all have been up together

    async def watch(self, member: Member) -> None:
        told = None
        while True:
            report = await member.ask()
            member.mark(bool(report and report.ready))
            member.metrics = report.metrics if report else []
            self._started = self._started or all(each.up for each in self.members)
            if report and report.load_error and not self._started:
                self._service.load_error = ModelError(report.load_error)  # this ends the server
            elif report and report.load_error and report.load_error != told:
                logger.error("Replica %d could not restart. %s", member.number, report.load_error)
            told = report.load_error if report else None
            await asyncio.sleep(_POLL_SECONDS)

    def ready(self) -> list[Member]:
        if not self._started:
            raise RefusedError("unavailable", "The model is still loading: try again in a moment.")
        if up := [member for member in self.members if member.up]:
            return up
        raise RefusedError("unavailable", "Every replica is restarting: try again in a moment.")

    def pick(self, marks: Sequence[int]) -> Member:
        running = {member.number: member.running for member in self.ready()}
        return self.members[self._affinity.pick(marks, running)]

    def collect(self) -> Iterator[Metric]:
        """The engines' metrics as last reported, with a `replica` label."""
        families = {"conversation_up": Metric("conversation_up", "1 while the replica can answer", "gauge")}
        for member in self.members:
            label = {"replica": str(member.number)}
            families["conversation_up"].add_sample("conversation_up", label, member.up)
            for theirs in (each for each in member.metrics if each.name != "conversation_up"):
                ours = families.setdefault(
                    theirs.name, Metric(theirs.name, theirs.documentation, theirs.type)
                )
                ours.samples += [sample._replace(labels=label) for sample in theirs.samples]
        return iter(families.values())
