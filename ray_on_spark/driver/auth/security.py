"""How one cluster is closed to strangers, and whether its traffic is encrypted."""

from __future__ import annotations

import functools
import os
import re
import secrets
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from ray_on_spark_server.wire import AskCertificate, Certificate

from ...config.model import ClusterConfig
from ...errors import ConfigError
from ...node import tls
from ...node.folder import PREFIX, NodeFolder
from ...node.ray_compat.http_servers import GUARDS_EVERY_PORT_SINCE, TOKENS_SINCE
from ...sizing.spark_conf import is_on
from ..application import Application
from . import ray_token
from . import variables as connection_variables

if TYPE_CHECKING:
    from .certificates import Authority

_SPARK_ENCRYPTS = (
    "spark.network.crypto.enabled",
    "spark.ssl.rpc.enabled",
    "spark.authenticate.enableSaslEncryption",
)
_ALL_THREE = f"Set {', '.join(tls.FILES)} to PEM files, or unset {tls.SWITCH}."


class Security:
    """Ray's gRPC ports are closed by its token where it has one, and else by its mutual TLS."""

    def __init__(self, cluster_id: str, config: ClusterConfig, application: Application) -> None:
        self._cluster_id = cluster_id
        self._application = application
        self._head_host = config.head_host
        release = application.ray_release
        self.secret = secrets.token_urlsafe(32)  # the job server's

        self.token, self._token_variables = None, dict[str, str]()
        if ray_token.is_wanted(config.authenticate):
            self.token, self._token_variables = ray_token.find_or_make()
        self.ray_checks_token = bool(self.token) and release >= TOKENS_SINCE
        self.read_key = None
        if self.token and release < GUARDS_EVERY_PORT_SINCE:
            self.read_key = secrets.token_hex(16)

        self.users_files = _users_files(config.node_variables(), application.conf)
        others_do = bool(self.users_files) or any(
            is_on(application.conf, it) for it in _SPARK_ENCRYPTS
        )
        self.encrypts = others_do if config.encrypt is None else config.encrypt
        tls_closes_ray = bool(self.token) and not self.ray_checks_token
        self.ray_has_tls = self.encrypts or bool(self.users_files) or tls_closes_ray
        if self.users_files and (problem := self._check_users(application.head_host, None)):
            raise ConfigError(problem)

    def prepare_head(self, folder: NodeFolder) -> None:
        if self.users_files:
            tls.link(folder, self.users_files)
        elif self.ray_has_tls:
            tls.write(folder, self._issue(self._heads_names()))
        if self.encrypts:
            folder.write(folder.job_server_authority, self._authority.certificate)

    def for_worker(self, call: AskCertificate) -> Certificate:
        """The files that it lacks."""
        if not self.users_files:
            return Certificate(files=self._issue(call.names))
        if problem := self._check_users(call.names[0], call.own):
            return Certificate(problem=problem)
        return Certificate(files={} if call.own else _read(self.users_files))

    @property
    def job_servers_authority(self) -> str | None:
        """The certificate by which callers know it. None where it speaks plain HTTP."""
        return self._authority.certificate if self.encrypts else None

    def for_job_server(self, folder: NodeFolder) -> ssl.SSLContext | None:
        if not self.encrypts:
            return None
        file = folder.path / "job_server.pem"
        folder.write(file, "".join(self._authority.issue(self._heads_names())))
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(file)
        folder.erase(file)
        return context

    def for_rows(self) -> str | None:
        if not self.encrypts:
            return None
        from .certificates import Authority

        authority = Authority(self._cluster_id)  # another, so that this key opens nothing of Ray's
        return "".join([*authority.issue(["localhost"]), authority.certificate])

    def for_callers(self, head: NodeFolder) -> dict[str, str]:
        """What a process on the head's host must have, beside the token, for `ray.init()`."""
        variables = {tls.SWITCH: "0"}
        if self.ray_has_tls:
            variables = tls.variables(head) | self.users_files
        if self._application.ray_release >= TOKENS_SINCE:
            variables[ray_token.MODE] = "token" if self.ray_checks_token else "disabled"
        return variables

    def for_this_process(self, head: NodeFolder) -> dict[str, str]:
        return self.for_callers(head) | self._token_variables

    def for_spark_tasks(self) -> dict[str, str]:
        """With these a task's `ray.init` is let in, whatever its HOME."""
        variables = {}
        if self.ray_checks_token and self.token:
            variables = {ray_token.MODE: "token", ray_token.TOKEN: self.token}
        elif self._application.ray_release >= TOKENS_SINCE:
            variables = connection_variables.changes({ray_token.MODE: "disabled"}, {})
        if self.ray_has_tls:
            # `ClientAddress` brings the certificate, and leaves its variables in the process. Spark
            # reuses a process only for tasks with the same environment, so this limits them.
            variables["RAY_ON_SPARK_CLUSTER_ID"] = self._cluster_id
        return variables

    @functools.cached_property
    def _authority(self) -> Authority:
        from .certificates import Authority  # not sooner: most clusters on a new Ray need none

        return Authority(self._cluster_id)

    def _issue(self, names: list[str]) -> dict[str, str]:
        key, certificate = self._authority.issue(names)
        return {
            tls.AUTHORITY: self._authority.certificate,
            tls.CERTIFICATE: certificate,
            tls.KEY: key,
        }

    def _heads_names(self) -> list[str]:
        given = self._head_host or self._application.jobs.driver_addresses()[0]
        return [*tls.own_names(self._application.head_host), given]

    def _check_users(self, address: str, certificate: str | None) -> str | None:
        """Ray would only time out, a minute later."""
        from .certificates import addresses_in

        try:
            named = addresses_in(certificate or _read(self.users_files)[tls.CERTIFICATE])
        except ValueError:
            return f"{tls.CERTIFICATE} on {address} is not a PEM certificate. {_ALL_THREE}"
        if address in named:
            return None
        return (
            f"Your {tls.CERTIFICATE} is not valid for {address}, where a Ray node runs: it names "
            f"{', '.join(named) or 'no address'}. Add that address, or put a certificate of its "
            f"own at the same path on each host. Or unset {tls.SWITCH} and pass encrypt=True, "
            "which makes one for each node."
        )


def _users_files(for_nodes: Mapping[str, str], conf: Mapping[str, str]) -> dict[str, str]:
    """By variable, the paths of the user's own certificates. Nothing if they want none."""
    # A process that another cluster's owner started has that cluster's variables.
    is_ours = re.search(rf"/{PREFIX}\w+/ray/tls/|^/proc/", os.environ.get(tls.KEY, ""))
    env = {**for_nodes, **({} if is_ours else os.environ)}
    if not tls.is_on(env):
        if tls.is_on({tls.SWITCH: conf.get(f"spark.executorEnv.{tls.SWITCH}", "")}):
            raise ConfigError(
                f"spark.executorEnv.{tls.SWITCH} is set, and {tls.SWITCH} in this process is not. "
                "Set it and its three files here too, or pass encrypt=True in place of them all."
            )
        return {}
    if unset := [name for name in tls.FILES if not env.get(name)]:
        raise ConfigError(f"{tls.SWITCH} is set, and {unset[0]} is not. {_ALL_THREE}")
    paths = {name: os.path.abspath(env[name]) for name in tls.FILES}
    _read(paths)
    try:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_verify_locations(paths[tls.AUTHORITY])
        context.load_cert_chain(paths[tls.CERTIFICATE], paths[tls.KEY], password="")
    except ssl.SSLError as error:
        raise ConfigError(
            f"The files of {tls.SWITCH} are not an authority's certificate, and a certificate with "
            f"its unencrypted key: {error}. {_ALL_THREE}"
        ) from None
    return paths


def _read(paths: Mapping[str, str]) -> dict[str, str]:
    texts = {}
    for name, path in paths.items():
        try:
            texts[name] = Path(path).read_text(encoding="utf-8", errors="replace")
        except OSError as error:
            raise ConfigError(f"{name} names no readable file: {error}. {_ALL_THREE}") from None
    return texts
