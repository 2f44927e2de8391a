name: diagdist
on: [push, pull_request]
permissions:
  contents: read
jobs:
  distributed:
    # Replace OWNER, and pin main to a commit.
    uses: OWNER/diagdist/.github/workflows/distributed.yml@main
    # To keep one comment up to date on pull requests, also grant `pull-requests: write` above:
    # with:
    #   comment-on: ${{ github.event.pull_request.number }}
