from draftline.pipelines.steps import expressions


class Expressions(expressions.Expressions):
    def run(self, table):
        """The values alone, or the first row's error."""
        values, failures = self.evaluate(table)
        for _, first in sorted(failures.items()):
            raise expressions.ExpressionError(first.message, first.code)
        return values
