- id: torch-compat-check
  name: torch-compat check
  description: Tell on which torch releases a use of torch breaks
  entry: torch-compat check
  # The project's own environment: one of the hook's own would download torch again.
  language: system
  types_or: [python, jupyter]
  require_serial: true
