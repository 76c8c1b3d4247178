"""The keeper: a small process that is the parent of every job, so that jobs outlive the agent."""
