"""Applies the stored weights of predictors. The relay imports it only once a version has one."""
