site_name: rollwright
site_description: Deep reinforcement learning that you extend instead of fork.
use_directory_urls: false # so that the site also opens from a folder
exclude_docs: hooks/
hooks: [docs/hooks/repository.py, docs/hooks/reference.py]
watch: [CONTRIBUTING.md, examples, src]
validation: {omitted_files: warn, absolute_links: warn, unrecognized_links: warn, anchors: warn}

# The site loads nothing from other hosts: no web fonts, and no repo_url, which fetches its stars.
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: teal, accent: teal}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: teal, accent: teal}
extra_css: [site.css]
extra: {generator: false}

markdown_extensions:
  - toc: {permalink: true, toc_depth: 3}
  - attr_list
  - pymdownx.highlight
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            docstring_options: {warn_missing_types: false}
            members: false # the hook writes the headings and signatures
            merge_init_into_class: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false

nav:
  - Home: index.md
  - Start:
      - getting-started.md
      - own-environment.md
      - Coming from SB3: from-sb3.md
      - PyTorch extractors: pytorch.md
      - RL Zoo: zoo.md
  - Algorithms:
      - Overview: algorithms.md
      - on-policy.md
      - off-policy.md
      - TQC and QR-DQN: quantiles.md
      - crossq.md
      - trpo.md
      - ars.md
      - memory.md
      - replay.md
      - Demonstrations: offline.md
      - Risk: risk.md
      - offpac.md
      - continual.md
      - Two players: two-players.md
      - Teams: teams.md
      - Many tasks: meta-learning.md
      - skills.md
      - vision.md
      - HyPE's parts: skill-parts.md
      - changepoints.md
  - Guides:
      - environments.md
      - suites.md
      - training.md
      - policy.md
      - extending.md
      - Rewards: rewards.md
      - examples.md
      - Experiments: experiments.md
      - accelerators.md
      - reports.md
      - Export: export.md
  - Reference:
      - API reference: reference.md
      - File formats and limits: files.md
      - combinations.md
  - Project:
      - benchmarks.md
      - architecture.md
      - CHANGELOG.md
      - CONTRIBUTING.md
