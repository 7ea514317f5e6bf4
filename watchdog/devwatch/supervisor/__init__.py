"""The only place where sources, policy, actions and outputs meet. `run` and `exec` share one loop."""
