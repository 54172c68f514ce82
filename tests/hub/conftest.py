from commands import quick_commands  # noqa: F401 (it is used by every test here)
