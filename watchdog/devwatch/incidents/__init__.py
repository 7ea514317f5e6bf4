"""Records what happens during a run, and explains it afterwards. docs/incidents.md has the record's format.

Writing:  entries --> history --> storage --> the file
Reading:  the file --> record --> evidence --> causes --> verdict --> report
                              \\-> replay
"""
