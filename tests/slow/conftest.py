from tests.agent.conftest import imported, job, new_supervisor, supervisor  # noqa: F401
