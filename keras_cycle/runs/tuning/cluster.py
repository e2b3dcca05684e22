"""A search over several processes, through KerasTuner's chief and workers.

Only workers' names and trials' numbers cross the network. All else is in the search's directory.
"""

import contextlib
import dataclasses
import os
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc
import keras_tuner
from keras_tuner.src import protos
from keras_tuner.src.distribute.oracle_chief import OracleServicer

from keras_cycle.runs.tuning.scheduler import TrialScheduler

_HOST_VARIABLE = "KERASTUNER_ORACLE_IP"
_PORT_VARIABLE = "KERASTUNER_ORACLE_PORT"
_NAME_VARIABLE = "KERASTUNER_TUNER_ID"
_LOOPBACK_HOSTS = ("127.0.0.1", "localhost", "[::1]")
_RPC_TIMEOUT_SECONDS = 600
_SHUTDOWN_TIMEOUT_SECONDS = 10
_POLL_INTERVAL_SECONDS = 0.2


@dataclasses.dataclass(frozen=True)
class ClusterConfig:
    """A process's name in a distributed search, and the address of its chief."""

    name: str
    host: str
    port: int

    @classmethod
    def from_environment(cls) -> ClusterConfig | None:
        """Reads KerasTuner's environment variables, and returns `None` if none is set."""
        host, port, name = (
            os.environ.get(variable, "")
            for variable in (_HOST_VARIABLE, _PORT_VARIABLE, _NAME_VARIABLE)
        )
        if not (host or port or name):
            return None
        if not (name and port.isdecimal() and 0 < int(port) < 2**16):
            raise ValueError(
                f"A search over workers needs {_NAME_VARIABLE}, which is `chief` or a worker's "
                f"name, and a port in {_PORT_VARIABLE}. Received: {name!r} and {port!r}"
            )
        return cls(name, host or _LOOPBACK_HOSTS[0], int(port))

    @property
    def is_chief(self) -> bool:
        return "chief" in self.name  # KerasTuner's rule.

    @property
    def address(self) -> str:
        return f"{self.host}:{self.port}"


@contextlib.contextmanager
def serve_trials(scheduler: TrialScheduler, chief: ClusterConfig) -> Iterator[None]:
    """Serves the scheduler's trials to workers, and enters the context once all have finished.

    The server runs until the context exits, so a late worker receives status `STOPPED`.
    """
    if chief.host not in _LOOPBACK_HOSTS:
        warnings.warn(
            f"The chief has no authentication: whoever reaches {chief.address} can stall the "
            "search. Use a private network.",
            stacklevel=1,
        )
    # KerasTuner's `start_server` would share a port with another search, and take its workers.
    server = grpc.server(ThreadPoolExecutor(1), options=[("grpc.so_reuseport", 0)])
    protos.get_service_grpc().add_OracleServicer_to_server(
        OracleServicer(_OracleAdapter(scheduler)), server
    )
    try:
        server.add_insecure_port(chief.address)
    except RuntimeError:
        raise ValueError(
            f"The chief cannot listen at {chief.address}: {_PORT_VARIABLE} must be free, and "
            f"{_HOST_VARIABLE} an address of this machine."
        ) from None
    server.start()
    try:
        print(f"The chief is waiting for workers at {chief.address}.", flush=True)
        _wait_until(scheduler.is_complete)
        yield
        _wait_until(scheduler.has_stopped_all_workers, _SHUTDOWN_TIMEOUT_SECONDS)
    finally:
        server.stop(grace=1).wait()


class ChiefClient:
    """A worker's connection to the chief."""

    def __init__(self, worker: ClusterConfig) -> None:
        self._address = worker.address
        channel = grpc.insecure_channel(worker.address, [("grpc.enable_http_proxy", 0)])
        self._stub = protos.get_service_grpc().OracleStub(channel)

    def wait_until_ready(self) -> None:
        """Returns once the chief answers, or raises `ConnectionError` after the timeout."""
        print(f"Waiting for the chief at {self._address}.", flush=True)
        self._call(self._stub.GetSpace, protos.get_service().GetSpaceRequest())

    def assign_trial(self, worker_name: str) -> int | None:
        """As `TrialScheduler.assign_trial`."""
        request = protos.get_service().CreateTrialRequest(tuner_id=worker_name)
        return int(self._call(self._stub.CreateTrial, request).trial.trial_id) or None

    def _call(self, method: Callable[..., Any], request: object) -> Any:
        try:
            return method(request, wait_for_ready=True, timeout=_RPC_TIMEOUT_SECONDS)
        except grpc.RpcError as error:
            raise ConnectionError(
                f"No trial came from the chief at {self._address}: {error.details()}"
            ) from error


class _OracleAdapter:
    """Adapts a scheduler to the interface that KerasTuner's `OracleServicer` calls."""

    def __init__(self, scheduler: TrialScheduler) -> None:
        self._scheduler = scheduler

    def get_space(self) -> keras_tuner.HyperParameters:
        return keras_tuner.HyperParameters()

    def create_trial(self, tuner_id: str) -> keras_tuner.engine.trial.Trial:
        number = self._scheduler.assign_trial(tuner_id)
        status = "RUNNING" if number else "STOPPED"
        return keras_tuner.engine.trial.Trial(self.get_space(), str(number or 0), status)


def _wait_until(condition: Callable[[], bool], timeout_seconds: float = float("inf")) -> None:
    deadline = time.monotonic() + timeout_seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
