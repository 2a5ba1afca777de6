"""What a recipe's steps add to an ordinary job: rows from an earlier step, and `columns` and `keep`."""
