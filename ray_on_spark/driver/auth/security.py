"""How a cluster keeps other users out, and whether its traffic is encrypted."""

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
    """One cluster's credentials. Each `for_` method returns what that party needs of them.

    Ray's gRPC ports are protected by Ray's token where the release has one, and by Ray's mutual
    TLS on earlier releases.

    Attributes:
        secret: What callers of the job server must present.
        token: Ray's token, or None if the user has turned authentication off.
        ray_checks_token: Whether this release of Ray checks the token itself.
        read_key: Lets a browser read the dashboard, on releases where our own guard protects it.
        users_files: The paths of the user's own TLS files, by Ray's variable for each.
        encrypts: Whether the job server and transfers use TLS.
        ray_has_tls: Whether Ray uses TLS, be it for encryption or only in place of the token.
    """

    def __init__(self, cluster_id: str, config: ClusterConfig, application: Application) -> None:
        self._cluster_id = cluster_id
        self._application = application
        self._head_host = config.head_host
        release = application.ray_release
        self.secret = secrets.token_urlsafe(32)

        self.token, self._token_variables = None, dict[str, str]()
        if ray_token.is_wanted(config.authenticate):
            self.token, self._token_variables = ray_token.find_or_make()
        self.ray_checks_token = bool(self.token) and release >= TOKENS_SINCE
        self.read_key = None
        if self.token and release < GUARDS_EVERY_PORT_SINCE:
            self.read_key = secrets.token_hex(16)

        self.users_files = _users_files(config.node_variables(), application.conf)
        spark_or_user_encrypts = bool(self.users_files) or any(
            is_on(application.conf, it) for it in _SPARK_ENCRYPTS
        )
        self.encrypts = spark_or_user_encrypts if config.encrypt is None else config.encrypt
        tls_replaces_token = bool(self.token) and not self.ray_checks_token
        self.ray_has_tls = self.encrypts or bool(self.users_files) or tls_replaces_token
        if self.users_files and (
            problem := self._users_certificate_problem(application.head_host, None)
        ):
            raise ConfigError(problem)

    def prepare_head(self, folder: NodeFolder) -> None:
        if self.users_files:
            tls.link(folder, self.users_files)
        elif self.ray_has_tls:
            tls.write(folder, self._issue(self._heads_names()))
        if self.encrypts:
            folder.write(folder.job_server_authority, self._authority.certificate)

    def for_worker(self, call: AskCertificate) -> Certificate:
        """The TLS files that a starting worker lacks, or what is wrong with the user's own."""
        if not self.users_files:
            return Certificate(files=self._issue(call.names))
        if problem := self._users_certificate_problem(call.names[0], call.own):
            return Certificate(problem=problem)
        return Certificate(files={} if call.own else _read(self.users_files))

    @property
    def job_servers_authority(self) -> str | None:
        """The certificate with which callers verify the job server. None for plain HTTP."""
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
        """A key and certificates, as PEM, for the connections of transfers."""
        if not self.encrypts:
            return None
        from .certificates import Authority

        authority = Authority(self._cluster_id)  # a separate one, so that Ray refuses this key
        return "".join([*authority.issue(["localhost"]), authority.certificate])

    def for_callers(self, head: NodeFolder) -> dict[str, str]:
        """The variables, besides the token, that `ray.init()` needs on the head's host."""
        variables = {tls.SWITCH: "0"}
        if self.ray_has_tls:
            variables = tls.variables(head) | self.users_files
        if self._application.ray_release >= TOKENS_SINCE:
            variables[ray_token.MODE] = "token" if self.ray_checks_token else "disabled"
        return variables

    def for_this_process(self, head: NodeFolder) -> dict[str, str]:
        return self.for_callers(head) | self._token_variables

    def for_spark_tasks(self) -> dict[str, str]:
        """The variables with which a Spark task can call `ray.init`, even with another HOME."""
        variables = {}
        if self.ray_checks_token and self.token:
            variables = {ray_token.MODE: "token", ray_token.TOKEN: self.token}
        elif self._application.ray_release >= TOKENS_SINCE:
            variables = connection_variables.changes({ray_token.MODE: "disabled"}, {})
        if self.ray_has_tls:
            # `ClientAddress` leaves TLS variables in a task's Python process. Spark reuses that
            # process only for tasks with the same environment, so this keeps them to one cluster.
            variables["RAY_ON_SPARK_CLUSTER_ID"] = self._cluster_id
        return variables

    @functools.cached_property
    def _authority(self) -> Authority:
        from .certificates import Authority  # slow to import, and often not needed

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

    def _users_certificate_problem(self, address: str, certificate: str | None) -> str | None:
        """What is wrong with the user's certificate, if anything. Ray would only time out."""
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
    """The paths of the user's own TLS files, by variable. Empty if they have not set any."""
    # A child of another cluster's driver inherits that cluster's variables. Ignore them.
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
