"""scikit-learn with imputation, scaling and one-hot encoding. As a script, it fits or applies its MLP:

peer_pipeline.py fit FILE TARGET MODEL
peer_pipeline.py predict FILE OUT MODEL
"""

import sys

import joblib
import pandas as pd
from sklearn.compose import TransformedTargetRegressor, make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler


def build_pipeline(model, regression: bool):
    numeric_steps = (
        make_pipeline(SimpleImputer(strategy="median"), StandardScaler()),
        make_column_selector(dtype_include="number"),
    )
    categorical_steps = (
        OneHotEncoder(handle_unknown="ignore", sparse_output=False),
        make_column_selector(dtype_exclude="number"),
    )
    model = TransformedTargetRegressor(model, transformer=StandardScaler()) if regression else model
    return make_pipeline(make_column_transformer(numeric_steps, categorical_steps), model)


if __name__ == "__main__":
    job, file, name, model_path = sys.argv[1:]
    table = pd.read_csv(file)
    if job == "predict":
        pd.DataFrame({"prediction": joblib.load(model_path).predict(table)}).to_csv(name, index=False)
    else:
        X, X_test, y, y_test = train_test_split(table.drop(columns=name), table[name], test_size=0.2, random_state=0)
        fitted = build_pipeline(MLPRegressor(random_state=0), True).fit(X, y)
        print(fitted.score(X_test, y_test))
        joblib.dump(fitted, model_path)
