import sqlite3
from contextlib import closing

from tests.support.server import Server


def sign_in(server):
    token = server.api.post("/console/sign-in", data={"key": "boss"}).cookies["shotcaller"]
    server.api.cookies.clear()
    return {"cookie": f"shotcaller={token}"}


def create_task(server, headers):
    return server.api.post("/console/tasks", data={"name": "made"}, headers=headers).status_code


def test_sign_out_revokes_only_its_session_on_every_replica(tmp_path, backend):
    flags = "--backend", backend.url, "--no-worker"
    with (
        Server(tmp_path, *flags, auth__admin_key="boss") as server,
        Server(tmp_path, *flags, auth__admin_key="boss") as replica,
        closing(sqlite3.connect(server.database_path, isolation_level=None)) as database,
    ):
        database.execute("INSERT INTO revoked_session (id, expires_at) VALUES ('expired', 1)")
        copied_cookie, other_cookie = sign_in(server), sign_in(server)
        assert create_task(replica, copied_cookie) == 303

        assert server.api.post("/console/sign-out", headers=copied_cookie).status_code == 303

        for relay in (server, replica):
            assert create_task(relay, copied_cookie) == 401
            assert relay.api.get("/", headers=copied_cookie).status_code == 401
            assert create_task(relay, other_cookie) == 303
        ((revoked_id,),) = database.execute("SELECT id FROM revoked_session")
        assert revoked_id != "expired"
