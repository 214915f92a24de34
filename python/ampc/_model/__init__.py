"""What ampc knows of the user's model, optimizer and batch."""
