"""The experiment behind every probe of the prefix cache: does one account hit what another warmed?

`sender` and `experiment` send; `trial`, `counts`, `granularity` and `verdicts` are pure.
"""
