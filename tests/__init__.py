"""A regular package, since pgx installs one called `tests` that would hide a plain folder."""
