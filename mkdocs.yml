site_name: groupwise
site_dir: .site
strict: true
use_directory_urls: false  # so that the pages open from the disk
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - pymdownx.highlight:
      noclasses: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            show_bases: false
            members_order: source
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
nav:
  - index.md
  - tutorial.md
  - examples.md
  - Guides:
      - from-trl.md
      - one-card.md
      - node.md
      - code.md
      - agents.md
      - frameworks.md
      - environments.md
      - research.md
      - comparing.md
  - Reference:
      - config.md
      - api.md
      - runs.md
      - tasks.md
      - rewards.md
      - maths.md
      - objective.md
      - models.md
      - templates.md
      - recipes.md
      - export.md
      - long-runs.md
      - outside-models.md
      - gpu.md
      - memory.md
      - scaling.md
      - servers.md
      - serving.md
      - diagnosis.md
      - studies.md
      - fidelity.md
      - evidence.md
      - performance.md
      - architecture.md
