"""What the compiler decided and why, as text and as a page."""
