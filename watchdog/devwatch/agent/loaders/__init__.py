"""All that the agent knows of torch's DataLoader: following its passes, seeking, and replacing its workers."""
