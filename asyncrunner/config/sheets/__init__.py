"""Sample sheets: a job for each row of a table, whose cells fill the `{column}`s of one job."""
