"""Where events and samples go. No output ever holds up sampling or an action."""
