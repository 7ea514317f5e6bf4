"""Incidents: record first, render later.

    history --entries--> storage --file--> record --> verdict --> page, terminal
                                                  \\-> replay

The supervisor loads only the left half until something goes wrong. docs/incidents.md has the format.
"""
