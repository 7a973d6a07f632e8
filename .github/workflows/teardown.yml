# Tears down on demand. Idle until AWS_DEPLOY_ROLE is set: see docs/ci.md in sagetext.
name: Teardown

on:
  workflow_dispatch:
    inputs:
      environment:
        description: An [env.NAME] in sagetext.toml, or default for the settings above them
        default: default
        required: true
      everything:
        description: Also remove the URL, the keys, the image, the logs and the uploaded weights
        type: boolean
        default: false

permissions:
  contents: read

jobs:
  teardown:
    # This sees only the repository's variable. The steps see the environment's, which overrides it.
    if: vars.AWS_DEPLOY_ROLE != ''
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    # With github_branch, the role trusts only a job that names no GitHub environment.
    environment: ${{ !vars.DEPLOY_BY_BRANCH && (inputs.environment) || '' }}
    # Shared with the deploy workflow.
    concurrency:
      group: aws-${{ inputs.environment }}
      cancel-in-progress: false
    permissions:
      contents: read
      id-token: write
    env:
      ENVIRONMENT: ${{ inputs.environment != 'default' && inputs.environment || '' }}
      EVERYTHING: ${{ inputs.everything && 'yes' || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Install
        run: bash .github/workflows/install.sh
      - uses: aws-actions/configure-aws-credentials@v6
        with:
          role-to-assume: ${{ vars[format('AWS_DEPLOY_ROLE_{0}', inputs.environment)] || vars.AWS_DEPLOY_ROLE }}
          aws-region: ${{ vars.AWS_REGION }}
          # An endpoint that is still starting cannot be deleted, and may take an hour.
          role-duration-seconds: 7200
      - name: Tear down
        run: sagetext teardown --yes ${EVERYTHING:+--all} ${ENVIRONMENT:+-c "env=$ENVIRONMENT"}
