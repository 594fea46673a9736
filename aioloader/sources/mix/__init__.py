"""`mix`: a source whose items come from several pipelines."""
