site_name: irlnx
use_directory_urls: false # So that the pages can be opened from a folder, with no server.
theme:
  name: material
  font: false
  features: [navigation.tabs, navigation.sections, navigation.footer, content.code.copy]
extra_css: [style.css]
hooks: [docs/tools/pages.py, docs/tools/tutorials.py, docs/tools/equations.py]
exclude_docs: tools/
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/tools/docstrings.py]
            docstring_section_style: list
            merge_init_into_class: true
            filters: ["!^_"]
            inherited_members: [summary, derive, predict, discount_band, mdp, demos, what_if, welfare, willingness_to_pay, score, actions, depth, n_actions, n_states]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Start:
      - index.md
      - getting-started.md
  - Tutorials:
      - tutorials/irl-researcher.md
      - tutorials/behavioural-scientist.md
      - tutorials/economist.md
      - tutorials/preferences.md
      - More worked examples:
          - tutorials/pendulum.md
          - tutorials/mice.md
          - tutorials/modes.md
          - tutorials/hidden-aggregator.md
  - How-to guides:
      - guides/install.md
      - guides/other-tools.md
      - Worlds and data:
          - guides/tables.md
          - guides/variables.md
          - guides/choices.md
          - guides/routes.md
          - guides/samples.md
          - guides/continuous.md
          - guides/preferences.md
          - guides/hidden-actions.md
      - Models:
          - guides/rewards.md
          - guides/populations.md
          - guides/modes.md
          - guides/risk.md
          - guides/memory.md
          - guides/aggregators.md
          - guides/extending.md
      - After the fit:
          - guides/inference.md
          - guides/counterfactuals.md
          - guides/ambiguity.md
          - guides/using-rewards.md
          - guides/reporting.md
      - Experiments:
          - guides/configs.md
          - guides/learning.md
          - guides/jax.md
  - Explanations:
      - explanations/model.md
      - explanations/choosing.md
      - explanations/uncertainty.md
      - explanations/ambiguity.md
      - explanations/samples.md
  - Gallery:
      - gallery/discounting.md
      - gallery/aggregation.md
  - Reference:
      - reference/statuses.md
      - reference/glossary.md
      - API:
          - reference/api/index.md
          - reference/api/irlnx.md
          - reference/api/irlnx.aggregators.md
          - reference/api/irlnx.ambiguity.md
          - reference/api/irlnx.datasets.md
          - reference/api/irlnx.discounts.md
          - reference/api/irlnx.envs.md
          - reference/api/irlnx.experiments.md
          - reference/api/irlnx.learning.md
          - reference/api/irlnx.machines.md
          - reference/api/irlnx.plots.md
          - reference/api/irlnx.rewards.md
          - reference/api/irlnx.risk.md
      - Inputs and outputs:
          - reference/worlds.md
          - reference/data.md
          - reference/configs.md
          - reference/sweeps.md
          - reference/saving.md
      - Methods:
          - reference/planning.md
          - reference/optimiser.md
          - reference/inference.md
          - reference/populations.md
          - reference/samples.md
          - reference/ambiguity.md
          - reference/learners.md
      - Speed and accuracy:
          - reference/scale.md
          - reference/kernels.md
          - reference/performance.md
          - reference/accuracy.md
  - Development:
      - development/contributing.md
      - development/design.md
      - changelog.md
