"""How results are shown: tables, plots and the page that holds both."""
