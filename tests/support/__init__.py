"""The helpers that the tests share: real daemons, images, registries and faulty servers."""
