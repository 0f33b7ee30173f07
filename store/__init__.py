"""Database tables, migrations and queries. Policy decisions belong to the layers above."""
