"""The affinity, as a request router of Ray Serve. Ray queues, probes, retries and drops the dead."""

import time
from typing import Any

from ray.serve.request_router import PendingRequest, RequestRouter, RunningReplica

from tunefork.server.cluster.affinity import Affinity, Trail


class PrefixRouter(RequestRouter):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._affinity = Affinity()

    async def choose_replicas(
        self, candidate_replicas: list[RunningReplica], pending_request: PendingRequest | None = None
    ) -> list[list[RunningReplica]]:
        """Only one is offered, or a holder that is slow to answer a probe would lose its session. Ray asks again."""
        trail, loads = Trail(()), self.replica_queue_len_cache
        if pending_request:
            trail, pending_request.routing_context.should_backoff = pending_request.kwargs["trail"], True
        await self._probe_queue_lens([x for x in candidate_replicas if loads.get(x.replica_id) is None], 0)
        replicas = {replica.replica_id.unique_id: replica for replica in self.curr_replicas.values()}
        running = {name: loads.get(replica.replica_id) or 0 for name, replica in replicas.items()}
        return [[replicas[self._affinity.place(trail, running, time.monotonic())]]] if replicas else []
