"""What a step that generates is made of: its settings, its prompts, its samples, and copying them."""
