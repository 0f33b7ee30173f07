"""Tests that the current code is compatible with release 0.1.0 (commit 41d7451).

They use only the public interface: the command, HTTP, SQL and the Alembic scripts. The files in
data/ were recorded from the release by generator/. When a test here fails, fix the code or add a
migration; never record the files again from later code.
"""
