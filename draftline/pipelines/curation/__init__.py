"""The algorithms and models behind the steps that de-duplicate, decontaminate, select, embed and classify rows."""
