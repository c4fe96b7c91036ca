"""Carries out a plan."""

from collections.abc import Callable
from pathlib import Path

from huggingface_hub import InferenceEndpoint

from conversation.deploy.endpoint import FAILED, Endpoint
from conversation.deploy.hardware import Footprint, instances_on_offer
from conversation.deploy.hub import Account, Repo
from conversation.deploy.plan import Plan, Wishes, make_plan


class Launch:
    """Making one only reads, so that its plan can be shown before `run` changes anything."""

    def __init__(self, account: Account, wishes: Wishes, model: Footprint) -> None:
        self.endpoint = Endpoint(account, wishes.name)
        existing = self.endpoint.find()
        self.plan: Plan = make_plan(wishes, account.namespace, model, instances_on_offer(account), existing)
        self._repo = Repo(account, self.plan.repo)
        private = self._repo.check_target(wishes.public)
        self.public = wishes.public if private is None else not private

    def run(self, bundle: Path, tell: Callable[[str], None]) -> InferenceEndpoint:
        """Each step looks at what is there, so a second run only finishes what the first left undone."""
        tell(f"Uploading to {self.plan.repo}.")
        revision = self._repo.upload(bundle, self.public)
        config, existing = self.plan.config(revision), self.plan.existing
        if existing is None:
            tell(f"Creating the endpoint at revision {revision[:8]}.")
            self.endpoint.create(self.plan.region, **config)
        elif config or existing.status in FAILED:
            tell(f"Updating the endpoint to revision {revision[:8]}.")
            self.endpoint.update(**config | {"revision": revision})
        else:
            tell(f"The endpoint already has revision {revision[:8]}.")
        if existing and existing.status == "paused":
            self.endpoint.resume()
        tell(f"Waiting for it to start. It carries on if you stop this command: see {self.endpoint.page}")
        return self.endpoint.wait(lambda state: tell(f"  {state}"))
