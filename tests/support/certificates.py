from ray_on_spark.driver.auth.certificates import Authority
from ray_on_spark.node import tls


def users_tls(folder, *addresses):
    """The variables of a user who has certificates of their own for Ray."""
    authority = Authority("the user's")
    key, certificate = authority.issue(addresses)
    texts = {tls.AUTHORITY: authority.certificate, tls.CERTIFICATE: certificate, tls.KEY: key}
    for name, text in texts.items():
        (folder / tls.FILES[name]).write_text(text)
    return {tls.SWITCH: "1"} | {name: str(folder / file) for name, file in tls.FILES.items()}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def tls_for_rows():
    authority = Authority("a cluster's")
    return "".join([*authority.issue(["localhost"]), authority.certificate])
