site_name: somcaps
site_description: Capsule layers for PyTorch, built around SOM routing
site_dir: build/site
use_directory_urls: false  # so that the built pages also open from a folder
exclude_docs: |
  /site/*
  !/site/wide.css
extra_css: [site/wide.css]

# docs/site/pages.py adds index.md (the README), the files that pages link to, and the API pages.
hooks: [docs/site/pages.py]
watch: [README.md, CONTRIBUTING.md, examples, somcaps]

nav:
  - Home: index.md
  - Installing: installing.md
  - Tasks:
      - Add a capsule layer: layers.md
      - Route a set: sets.md
      - Route a grid: grids.md
      - Map your data: maps.md
      - Share a map as a page: explorer.md
      - Quantise with a map: codebook.md
      - Semantic IDs: semantic-ids.md
      - Classify your images: your-images.md
      - Retrieve by interests: interests.md
      - Find patterns in points: constellations.md
      - Work with other code: porting.md
      - Write a router: custom-routers.md
  - Methods:
      - SOM routing: som-routing.md
      - Other routers: routers.md
      - Sparse inference: sparse-inference.md
  - Evidence:
      - What routing buys: evidence.md
      - Speed and memory: speed.md
      - Guarantees and limits: guarantees.md
  - Reference:
      - Glossary: glossary.md
      - The training command: training.md
      - Back ends: backends.md
      - Changelog: repository/CHANGELOG.md
      - Contributing: repository/CONTRIBUTING.md
  - API: api.md

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, navigation.indexes, navigation.footer, content.code.copy]

markdown_extensions:
  - admonition
  - tables
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors of GitHub and GitLab, so that one link serves there and here.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            extensions: [docs/site/docstrings.py]
            allow_inspection: false
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_if_no_docstring: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            show_attribute_values: false
