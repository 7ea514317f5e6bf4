from tests.agent.conftest import job, new_supervisor, supervisor  # noqa: F401
