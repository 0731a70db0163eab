"""From a CSV file to predictions: python csv_to_predictions.py FILE TARGET_COLUMN"""

import argparse

import pandas as pd
from sklearn.model_selection import train_test_split

import bpfast

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("file")
parser.add_argument("target", help="the column to predict")
parser.add_argument("--regress", action="store_true", help="the target is a quantity, not a class")
options = parser.parse_args()

table = pd.read_csv(options.file, sep=None, engine="python", skipinitialspace=True)
if options.target not in table:
    parser.error(f"there is no column {options.target!r} among {list(table)}")
table = table.dropna(subset=options.target)
y = table.pop(options.target)
X_train, X_test, y_train, y_test = train_test_split(table, y, random_state=0)

kind = bpfast.TabularRegressor if options.regress else bpfast.TabularClassifier
model = kind(random_state=0).fit(X_train, y_train)
print(pd.DataFrame({"actual": y_test, "predicted": model.predict(X_test)}).head())
print(
    f"{'R²' if options.regress else 'accuracy'} on held-out rows: {model.score(X_test, y_test):.3f}"
)
