"""`fedgraph certs`."""

import shutil
import subprocess

import pytest
from cryptography import x509

from fedgraph.transport.credentials import Credentials


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*.pem")}


def test_issuing_again_changes_nothing(command, tmp_path):
    command("certs", "names=[a,'<b>/..']", "hosts=[127.0.0.1,example.org]")
    before = contents(tmp_path)
    assert "already issued" in command("certs", "names=[a]", "hosts=[127.0.0.1,example.org]")
    assert "action=renew" in command("certs", "hosts=[other.example.org]", status=2)
    assert contents(tmp_path) == before
    assert Credentials.load(tmp_path / "certs", "<b>/..").name == "<b>/.."
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("key.pem")} == {0o600}


def test_a_request_keeps_the_key_at_the_client(command, tmp_path):
    def receive():
        for name in ("ca.pem", "cert.pem"):
            shutil.copy(tmp_path / "certs/a" / name, tmp_path / "bank")
        return x509.load_pem_x509_certificate(Credentials.load(tmp_path / "bank", "a").chain)

    command("certs", "hosts=[127.0.0.1]")
    command("certs", "action=request", "names=[a]", "out=bank")
    sign = ("certs", "action=sign", "request=bank/request.pem")
    assert "is for 'a', not for 'b'" in command(*sign, "names=[b]", status=2)
    command(*sign, "names=[a]", "days=20")
    first = receive()
    command("certs", "action=renew", "names=[a]")
    second = receive()
    assert second.not_valid_after_utc > first.not_valid_after_utc and not (tmp_path / "certs/a/key.pem").exists()

    command("certs", "action=revoke", "names=[a]")
    assert Credentials.load(tmp_path / "certs", "server").revoked() == {first.serial_number, second.serial_number}
    assert "revoked" in command("certs", "action=renew", "names=[a]", status=2)
    assert "new key" in command(*sign, "names=[a]", status=2)


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_existing_ca_signs_and_keeps_its_key(command, tmp_path):
    def openssl(arguments):
        subprocess.run(["openssl", *arguments.split()], check=True, capture_output=True, timeout=60)

    openssl("req -x509 -newkey rsa:2048 -nodes -subj /CN=corporate -keyout corp.key -out corp.pem")
    command("certs", "names=[a]", "hosts=[127.0.0.1]", "ca.cert=corp.pem", "ca.key=corp.key")
    openssl("verify -CAfile corp.pem -purpose sslclient certs/a/cert.pem")
    openssl("verify -CAfile corp.pem -purpose sslserver -verify_ip 127.0.0.1 certs/server/cert.pem")
    assert not (tmp_path / "certs/ca/key.pem").exists()
    assert "Give ca.cert=" in command("certs", "names=[b]", status=2)
