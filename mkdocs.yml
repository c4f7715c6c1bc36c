site_name: pvlight
# The site works straight from the disk, and loads nothing from other hosts.
use_directory_urls: false

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.footer, content.code.copy]

nav:
  - Overview: index.md
  - Map an orthophoto:
      - vectorize.md
      - report.md
      - model-card.md
      - roofs.md
      - register.md
      - measure.md
      - scale.md
  - Check a map:
      - checking.md
      - estimate.md
      - your-own-data.md
  - Calibrate a network:
      - callback.md
      - calibration.md
      - training.md
      - export.md
  - Python:
      - python.md
      - api.md
  - Project:
      - benchmarks.md
      - development.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - admonition
  - pymdownx.betterem # This keeps the stars of T* and τ* from being read as emphasis.
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true

# There is no search plugin: from the disk, search would need a script from another host.
plugins:
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false
